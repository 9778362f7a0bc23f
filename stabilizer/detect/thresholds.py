"""Every threshold by which a run's health is judged. docs/detection.md explains the rule that uses them.

Entropy is always normalised: 1 is uniform attention, and 0 is one key for each query.
"""

# A rise of the loss, over its level at the last safe sample
MIN_RELATIVE_RISE = 0.1  # less is within what a change of data does
MIN_RISE_NATS = 0.1  # a loss near zero moves by far more than 10% with no harm
LARGE_RELATIVE_RISE = 0.25  # worth a warning even with no other symptom
RISE_OVER_NOISE = 2  # times how far the loss usually moves between samples, or its standard error
RISEN_SAMPLES = 2  # in a row, since one may be a hard batch

# NaN that leaves the weights finite
NAN_STREAK_STEPS = 10  # a masked batch, or one that a GradScaler skips, does no harm unless it lasts so long
NAN_LOSS_SAMPLES = 3  # in a row with such a streak, for a warning

# Progress of the loss
SOLVED_LOSS_SHARE = 0.15  # of the first loss: below it, sharp attention is how the task was solved
UNTRAINED_LOSS_SHARE = 0.5  # of the first loss: above it, a new model has learned little
FAST_FALL_SHARE = 0.75  # of the recent mean: a run that improves so fast is not being harmed
FALL_SHARE = 0.97  # of the recent mean: any less of a fall counts as a level loss
PROGRESS_SHARE = 0.9  # of the loss when it last made progress

# A newly initialised model
FLAT_ENTROPY = 0.8  # attention starts out above it, and selects little there
NEW_MODEL_MAX_LOGIT = 10  # and with small logits in every layer

# Saturation: the max logit over the entropy. Heads that are sharp by design get there with small logits.
LOGIT_FLOOR = 1.0  # a lower max logit no longer lowers the saturation
ENTROPY_FLOOR = 0.1  # a lower entropy no longer raises it
MAX_LAYER_SATURATION = 1000  # healthy models have single layers that come near it
MAX_MODEL_SATURATION = 500  # of the median layer's logit over the mean entropy
MODEL_SATURATION_WARNING = 260  # runs that get no further often end well
SHARP_ENTROPY = 0.3  # those limits hold only below it, and healthy pretrained models lie above it
MIN_SATURATION_GROWTH = 4  # times the first sample's, since a pretrained model may have started sharp
COLLAPSED_ENTROPY = 0.2  # a mean so low needs no growth: the run was collapsed when first seen
ONE_HOT_ENTROPY = 0.05  # a mean so low is a collapse whatever the logits, as under QK-norm or a soft cap
WARNING_SHARE = 0.75  # of a layer's limit and of the one-hot entropy, so that the warning comes first
SUSPECT_START_SATURATION = 175  # of the model: a first sample above it may be unhealthy already
SUSPECT_START_RISE = 1.25  # times that sample's loss: a later loss above it shows that it was worth keeping
ENTROPY_FALL_FACTOR = 3  # a layer that loses two thirds of its entropy as the loss rises has collapsed
MIN_ENTROPY_FALL = 0.1  # smaller falls are noise, or a layer that was sharp before
UNSELECTIVE_ENTROPY = 0.95  # healthy pretrained models have a mean below it

# Tokens that have become alike, by the q-similarity of a layer
IDENTICAL_SIMILARITY = 0.9995  # the queries are the same but for rounding
ALIKE_SIMILARITY = 0.97  # dropout keeps identical tokens from scoring more
DISTINCT_SIMILARITY = 0.9  # a layer must once have been below it, or it was built that way
UNIFORM_ENTROPY = 0.99  # the last layer alone counts if it selects nothing at all
ACTIVE_MAX_LOGIT = 3  # a layer below it has merely been switched off
ALIKE_LAYER_SHARE = 0.5  # of the layers, since a few are alike in healthy models
ALIKE_ALARM_AGE = 2  # times the run's age when it began, since healthy runs pass through it on a plateau
ALIKE_WARNING_AGE = 1.5  # likewise, for the warning

# The weights, in the median block, and the logits that they make
UPDATE_SPEEDUP = 2  # times the earlier update ratio: harder data does not speed the weights up so
STALLED_UPDATE_SHARE = 0.15  # of the recent update ratio
KEPT_LR_SHARE = 0.5  # of the recent learning rate: below it, the schedule explains smaller updates
MAX_UNTRAINED_LOGIT = 20  # of the median layer. A model that has learned little has no use for more.
MAX_WEIGHT_GROWTH = 10  # times the first size, in a model that has learned little
MAX_GROWTH_WITHOUT_PROGRESS = 2  # times the size when the loss last made progress
MOVING_UPDATE_RATIO = 0.005  # weights that move less have stopped growing

# Recovery
INCIDENT_SLACK = 2  # lowers the bar during an incident, so that a run that hovers at it has only one
RECOVERY_SAMPLES = 3  # in a row without a symptom
RECOVERY_SHARE = 0.25  # of the trouble's length, so that a long incident does not end on a short lull

# A safe state, which is close to the recent past. Trouble begins as a drift, well before a symptom.
MAX_DRIFT = 0.1  # of the mean entropy or q-similarity, from its recent mean
MAX_SATURATION_JUMP_FACTOR = 2  # times the recent saturation
MAX_SATURATION_JUMP = 5  # on top of that, since saturation starts near 1
MAX_UPDATE_SLOWDOWN = 3  # of the update ratio, in a new model that has learned little
MAX_LR_JUMP = 5  # times the recent learning rate: one such step can ruin the weights before a loss shows it

# The event "limited", which is no alarm
LIMITED_SAMPLES = 5  # whose median is taken

# A step that is far out of line with the steps before it
OUTLIER_MIN_STEPS = 10  # that are seen before any is judged
OUTLIER_OVER_NOISE = 6  # times the mean distance of a step from the level
OUTLIER_RELATIVE_RISE = 0.35  # of the loss: single batches of healthy public runs come close to it
OUTLIER_RISE_NATS = 0.75  # or the first loss, if less: a nearly solved task learns from its few hard batches
OUTLIER_GRADIENT_FACTOR = 6  # times the gradient norm's level, beyond what a higher loss explains
OUTLIER_STREAK_SHARE = 0.6  # of the limit, for a step that follows an outlier
LASTING_STEPS = 50  # outliers in a row are a lasting change, and become the new level
NEAR_MISS_RAISE = 0.15  # of the limit, after a streak that only just passed it: the data has a long tail
NEAR_MISS_DECAY = 5e-5  # a step, by which the limit comes down again
RECURRING_STREAKS = 25  # after so many, outliers are part of the data, and the limit makes room for them
RECURRING_DECAY = 0.005  # a step, by which that count falls. Rarer outliers stay outliers.
SPIKE_OVER_NOISE = 10  # for a smaller rise of the loss, of MIN_RELATIVE_RISE, to count as a spike
SPIKE_STEPS = 3  # for which such a rise must last

# A router whose load has collapsed. Its spread is 0 if all tokens go to the same experts, and 1 if even.
COLLAPSED_ROUTER_SPREAD = 0.1
RECOVERED_ROUTER_SPREAD = 0.3
ROUTER_SAMPLES = 5  # in a row, since new routers often collapse for a few steps and spread out again

# A logged loss curve without attention, whose last window is compared with its best
ENDS_DIVERGED_RISE = 0.05  # healthy public runs end within it
ENDS_DIVERGED_OVER_NOISE = 6  # times the standard error of the difference. The best of 50 is low by chance.
