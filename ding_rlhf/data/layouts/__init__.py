"""Rows to conversations: what the columns of a row mean."""
