"""OpenAI's full-duplex GPT-Live."""
