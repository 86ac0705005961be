"""The HTTP endpoints of the console's pages. Each page's module defines a Flask `blueprint`."""
