# `restore` looks for connections of this name, to tell whether Batchwright is running.
APPLICATION_NAME = "batchwright"
