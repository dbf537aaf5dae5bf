"""Whether speech has its treble, or lost it to a telephone, a low sample rate or a codec.

The mean level cannot tell, since codecs and rounding fill an empty band with noise. But in whole speech some
frames, such as those of an s, have about as much above 6 kHz as below 3 kHz.
"""

import numpy as np

from jaxgmm.speakers.frontend.spectra import HERTZ, rank_value

LOW, TREBLE = (HERTZ > 200) & (HERTZ < 3300), (HERTZ > 6200) & (HERTZ < 7000)
QUIET, BRIGHT = 0.15, 0.95  # the ranks of the treble's steady noise, and of the frames that have most treble
LEAST_DB = -20  # whole speech seldom has under -12, nor a line's over -34
WORD_FRAMES, LEAST_DB_IN_A_WORD = 100, -30  # less than a second may have no such frame


def has_treble(spectra: np.ndarray) -> bool:
    low, treble = spectra[:, LOW].mean(1), spectra[:, TREBLE].mean(1)
    least_db = LEAST_DB if len(spectra) >= WORD_FRAMES else LEAST_DB_IN_A_WORD
    margins = treble - 2 * rank_value(treble, QUIET) - 10 ** (least_db / 10) * low
    return rank_value(margins, BRIGHT) > 0
