"""What each op does on a virtual GPU: the memory it takes, the time it costs and the values it gives."""
