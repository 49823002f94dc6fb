"""What running or loading gives back: thin fronts for the analysis and the charts."""
