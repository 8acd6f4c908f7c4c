"""Running a model's code: `client` outside bubblewrap, and `server` within it."""
