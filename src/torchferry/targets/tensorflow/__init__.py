"""TensorFlow and TFLite. Nothing here imports TensorFlow: only its worker does."""
