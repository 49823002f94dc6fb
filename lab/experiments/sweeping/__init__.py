"""lab.sweep: `grid` lists points, `bench` times them, `rounds` decides how often."""
