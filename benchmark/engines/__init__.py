"""Live engines, with the plugin off and on."""
