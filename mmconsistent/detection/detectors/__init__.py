"""Every kind of detector behind one interface, and the parts of our own."""
