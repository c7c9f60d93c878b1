"""The line that speaks SIP and RTP. No other part imports the SIP libraries.

They read and write messages, SDP and digests. Transactions, dialogs, admission and the media path
are our own, as the libraries' neither retransmit nor check who is calling.
"""
