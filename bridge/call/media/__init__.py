"""The audio of a call. A frame passes here by plain calls, and no rule sees it."""
