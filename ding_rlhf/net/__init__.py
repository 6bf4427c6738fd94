"""HTTP requests with retries, and checks of endpoints."""
