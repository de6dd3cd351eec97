"""The store on disk: journals of open sessions, and immutable shards of finished ones."""
