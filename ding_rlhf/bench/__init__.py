"""Measures runs."""
