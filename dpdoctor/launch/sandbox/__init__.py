"""Has the operating system enforce the write guard.

`tiers` chooses how, and puts `enter` before the script's command. That program applies `overlay` or `landlock` to
itself and becomes the script. After the run, `changes` lists what was written.
"""
