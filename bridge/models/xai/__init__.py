"""xAI's Grok voice models."""
