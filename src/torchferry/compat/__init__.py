"""What lets old code run at all: absent devices, moved names, missing packages and kernels."""
