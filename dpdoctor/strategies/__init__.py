"""One folder for each way of spreading training over GPUs. `docs/architecture.md` lists what a folder holds."""
