"""Draws runs."""
