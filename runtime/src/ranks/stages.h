/* In a pipeline, each position on one mesh axis has entry points of its own. A rank keeps those,
 * and of the states and the weights only what they use. */

#ifndef OAR_RANKS_STAGES_H
#define OAR_RANKS_STAGES_H

#include "plan.h"

/* Once the plan is decoded: drops the entry points and the states of other positions. */
oar_status oar_keep_own_stages(oar_plan *plan, oar_error *error);

/* Once the sections are decoded too: verifies the weights that the rank needs, unmaps the rest,
 * and drops the launches that would bind those. */
oar_status oar_keep_own_weights(oar_plan *plan, oar_error *error);

#endif
