"""Caffe2 nets, written with no Caffe2."""
