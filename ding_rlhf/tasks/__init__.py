"""Finding, describing and copying ready tasks. A task is a folder with a config.yaml."""
