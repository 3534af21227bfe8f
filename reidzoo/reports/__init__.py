"""Tables, confidence intervals, charts and visualizations of finished runs."""
