"""The sentences that reports, replays and the live lab show for the codes in episode records."""

# By the `reason` column: why a shield rejected a proposal.
VETO_REASONS = {
    "disagrees": "It is not the teacher's choice.",
    "costs_more": "Its best plan costs too much more than the teacher's.",
    "not_finite": "The pilot gave no finite answer.",
    "no_answer": "The pilot's solver gave no answer.",
    "terrain": "The backup law would then hit the ground.",
    "hard_landing": "The backup law would then land too hard.",
    "out_of_bounds": "The backup law would then leave the map.",
    "fuel": "The backup law would then run out of fuel before it lands.",
    "time": "The backup law could then not land within the time limit.",
    "off_screen": "The lander would then leave the screen.",
    "swerving": "The backup law would then tilt too far, or move sideways too fast near the ground.",
    "waking": "Firing now would keep the lander from coming to rest.",
    "leaves_safe_set": "The backup law would then leave the safe set.",
    "no_recovery": "The backup law would then not reach its terminal set in time.",
}

# By the `source` column: whose action was executed after a veto.
ACTION_SOURCES = {
    "teacher": "The teacher's action was executed.",
    "backup": "The backup law's action, or one nearer to the proposal that passed the check, was executed.",
    "held": "The previous action was held.",
    "unprotected": "No action was known to be safe, so an unchecked one was executed.",
}

# By a lander's outcome, as `TaskDescription.describe_outcome` words it.
FAILURE_OUTCOMES = {
    "crashed": "Crashed: the hull hit the ground.",
    "out of bounds": "The lander left the map.",
    "off screen": "The lander left the screen.",
    "timeout": "The time limit passed before the lander came to rest.",
    "off pad": "The lander came to rest outside the flags.",
    "one leg": "The lander came to rest, but only one leg reported contact.",
    "landed on another pad": "The landing was soft, but not on the target pad.",
}

SHIELD_DESCRIPTIONS = {
    "off": "With no shield, every action that the pilot proposes is executed.",
    "recover": "The recover shield vetoes a proposal unless a backup law, a simple fallback controller, could still"
    " keep the system safe afterwards, even with the worst fault.",
    "cost": "The cost shield vetoes a proposal whose best plan costs more than the teacher's by over a margin.",
    "disagree": "The disagree shield vetoes every proposal that differs from the teacher's action.",
}

POLICY_DESCRIPTIONS = {
    "nano": "nano is a small text model that learned from the MPC.",
    "nano-instructed": "nano-instructed is nano with a reader of sentences: type an instruction above the scene.",
    "mpc": "mpc is the model predictive controller that teaches the students. It estimates the engine's strength.",
    "mpc-published": "mpc-published is the adaptive MPC with its published settings.",
    "mpc-fixed": "mpc-fixed is an MPC that assumes a healthy engine.",
    "mpc-switching": "mpc-switching is an MPC whose plans pay for each change of action.",
    "feedback": "feedback is a fixed feedback law that does not plan.",
    "backup": "backup is the recover shield's cautious fallback controller.",
    "wanderer": "wanderer is an MPC that heads for random pads, to make varied training data.",
    "qp": "qp plans by quadratic programming, and estimates the engine's strength.",
    "qp-published": "qp-published is the quadratic programming planner with its published settings.",
    "qp-fixed": "qp-fixed is a quadratic programming planner that assumes a healthy engine.",
    "gtrxl": "gtrxl is a transformer over recent steps, trained by PPO.",
    "ppo": "ppo is a small network trained by PPO.",
    "dqn": "dqn is a small network trained by deep Q-learning.",
    "linear": "linear is a linear policy found by an evolution strategy.",
    "random": "random picks any action.",
    "keyboard": "keyboard is you, with the arrow keys or the buttons below the scene.",
}
