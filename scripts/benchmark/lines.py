from .twilio import Twilio

LINES = {"twilio": Twilio}
