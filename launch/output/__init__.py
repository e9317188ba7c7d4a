"""These modules put plans and reports into words."""
