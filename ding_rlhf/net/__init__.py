"""HTTP for judges, served rewards and inference servers: the client, its retries, and checks of URLs and API keys."""
