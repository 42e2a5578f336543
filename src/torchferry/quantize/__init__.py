"""A verified float file in fp16 or int8, with the layers that hurt kept in float."""
