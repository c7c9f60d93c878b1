"""The processes that serve one set of numbers: how they find each other, and pass requests on."""
