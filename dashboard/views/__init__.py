"""Each page has a module here, which only lays it out."""
