"""The half that runs in its own process, where slow work harms nobody."""
