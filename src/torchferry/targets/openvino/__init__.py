"""OpenVINO's IR: `OUT.xml` with the graph, and `OUT.bin` with the weights. Read `backend.py` first."""
