"""From a scenario to a running simulation. Only this package knows every part."""
