"""An Oarlock backend for AMD's gfx942."""
