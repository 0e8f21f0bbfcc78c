"""The hatch hooks that build every oprack distribution."""
