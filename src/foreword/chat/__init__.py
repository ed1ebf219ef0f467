"""From a chat request to prompt text and ids: normalize, render, audit, guard."""
