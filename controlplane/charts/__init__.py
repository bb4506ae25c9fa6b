"""Charts, as Plotly figures in plain JSON. The browser draws them."""
