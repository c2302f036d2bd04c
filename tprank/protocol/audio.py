"""The form of the log-mel features that clients compute and servers take."""

RATE = 16000
"""Samples a second."""

FFT_SIZE = 400
"""The samples of one frame's spectrum."""

HOP = 160
"""The samples from one frame to the next."""

FRAMES_A_SECOND = RATE // HOP
