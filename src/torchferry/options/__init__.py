"""Every option of a conversion, declared once."""
