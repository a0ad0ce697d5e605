"""One folder for each way of spreading training over GPUs."""
