"""Progress, dashboards, and signs of trouble."""
