"""Forms. They read what was typed; the actions that they call check it."""
