// Answers the live lab's requests in the browser, as lab/server.py does, for the task `arcade`.
import { Simulator, Terrain } from "./arcade.js";
import { Mpc } from "./mpc.js";

const PATH_UNITS_PER_SIZE = 10; // as in lab/frames.py
const TIME_TOLERANCE_SECONDS = 1e-9;

/** A request that cannot be carried out. Its message is shown on the page. */
class RequestError extends Error {}

const roundTo = (value, decimalCount) => Number(value.toFixed(decimalCount));

class LocalEpisode {
  #constants;
  #task;
  #request;
  #policy;
  #history;
  #simulator;
  #mpc;
  #faults;
  #lastAction;

  constructor({ constants: C, maps, catalog }, policies, request) {
    const { x, y, vx, vy, tilt } = request;
    this.scene = { ...maps[request.map], target: request.pad };
    this.keyboardAction = C.NOOP_ACTION;
    const terrain = new Terrain(C, this.scene);
    const maxY = C.CEILING - C.RADIUS;
    if (x < C.RADIUS || x > C.WIDTH - C.RADIUS || y > maxY) {
      throw new RequestError(
        `the start is outside the sky: x must be ${C.RADIUS} to ${C.WIDTH - C.RADIUS}, and y at most ${maxY}`,
      );
    }
    const groundHeight = terrain.getMaxHeight(x, x);
    if (y <= groundHeight)
      throw new RequestError(`the start is inside a hill: y must be above ${roundTo(groundHeight, 1)} at x=${x}`);

    this.#constants = C;
    this.#task = catalog[0].task;
    this.#request = request;
    this.#policy = policies[request.pilot];
    this.#history = this.#policy?.createHistory?.();
    this.#simulator = new Simulator(terrain, { x, y: y + C.RADIUS, vx, vy, tilt });
    this.#mpc = new Mpc(terrain);
    this.#lastAction = C.NOOP_ACTION;
    this.#faults = request.fault_at === null ? [] : [{ time: request.fault_at, strength: request.strength }];
  }

  get #time() {
    return this.#simulator.substepCount * this.#constants.SUBSTEP_SECONDS;
  }

  get #engineStrength() {
    const startedFaults = this.#faults.filter(({ time }) => time <= this.#time + TIME_TOLERANCE_SECONDS);
    return Math.min(1, ...startedFaults.map(({ strength }) => strength));
  }

  injectFault(strength) {
    if (strength >= this.#engineStrength) {
      throw new RequestError(
        `the thrust is already at ${this.#engineStrength}: set “Thrust left” below that to cut it`,
      );
    }
    this.#faults.push({ time: this.#time, strength });
  }

  /** Return the prompt's fields by name, as teachers/arcade/features.py does. */
  #extractFeatures(state) {
    const C = this.#constants;
    const [padLeft, padRight, padHeight] = this.scene.pads[this.scene.target];
    const { terrain } = this.#simulator;
    const driftX = state.x + C.CLEARANCE_HORIZON * state.vx;
    return {
      ...state,
      altitude: state.y - C.RADIUS - padHeight,
      offset: state.x - (padLeft + padRight) / 2,
      engine: (100 * this.#mpc.thrust) / C.RATED_THRUST,
      steering: 100,
      pad_width: padRight - padLeft,
      ridge_clearance: state.y - C.RADIUS - terrain.computeRoute(state).routeHeight,
      clearance: state.y - C.RADIUS - terrain.getMaxHeight(Math.min(state.x, driftX), Math.max(state.x, driftX)),
      flown: this.#lastAction,
      delay: 0,
      noise: 0,
    };
  }

  #getLanderState() {
    const { x, y, vx, vy, tilt } = this.#simulator.state;
    return { x, y: y - this.#constants.RADIUS, vx, vy, tilt };
  }

  #getEnding() {
    const { outcome } = this.#simulator;
    if (!outcome) return {};
    const label = outcome === "off_pad" ? "landed on another pad" : outcome.replaceAll("_", " ");
    return { succeeded: outcome === "landed", outcome: label };
  }

  /** Run one step, and return its "steps" message. */
  async runStep() {
    const state = { ...this.#simulator.state };
    const features = this.#extractFeatures(state);
    Object.assign(features, this.#history?.computeFeatures(features, this.#lastAction));
    const startMs = performance.now();
    const { costs, action: teacher, trajectory } = this.#mpc.searchPlans(state);
    const plannedMs = performance.now();
    const builtInAction = this.#request.pilot === "keyboard" ? this.keyboardAction : teacher;
    const {
      action: proposed,
      probabilities,
      prompt,
    } = (await this.#policy?.selectAction(features)) ?? { action: builtInAction };
    const policyMs = this.#policy ? performance.now() - plannedMs : plannedMs - startMs;
    const executed = this.#request.shield === "off" ? proposed : teacher;

    const toPathUnits = (offset) => (PATH_UNITS_PER_SIZE * offset) / this.#constants.RADIUS;
    const step = {
      ...this.#getLanderState(),
      ...Object.fromEntries(
        Object.keys(this.#task.lander.readouts).map((name) => [`feature:${name}`, roundTo(features[name], 2)]),
      ),
      ...(proposed !== executed && { vetoed: true, reason: "disagrees", source: "teacher" }),
      "strength:engine": 100 * this.#engineStrength,
      teacher,
      proposed,
      executed,
      prompt,
      probabilities: probabilities && Array.from(probabilities, (probability) => 100 * probability),
      best_cost: costs[teacher],
      extra_costs: costs.map((cost) => roundTo(cost - costs[teacher], 3)),
      path: trajectory.flatMap(({ x, y }) => [x - state.x, y - state.y].map(toPathUnits)),
      policy_ms: roundTo(policyMs, 1),
    };
    this.#simulator.step(executed, this.#engineStrength);
    this.#mpc.observeTransition(state, executed, this.#simulator.state);
    this.#lastAction = executed;
    const steps = Object.fromEntries(Object.entries(step).map(([name, value]) => [name, [value]]));
    return { type: "steps", steps, final_state: this.#getLanderState(), ...this.#getEnding() };
  }
}

/**
 * Return the `connect` function that LiveLab takes.
 * @param {object} pageData The JSON that lab/static.py embedded in the page.
 * @param {object} policies By name, the pilots besides "mpc" and "keyboard". Each has `selectAction(features)`, which
 *   returns {action, probabilities, prompt} or a promise of that.
 */
export function createEpisodeServer(pageData, policies = {}) {
  return (sendMessage) => {
    let runningEpisode = null;

    async function streamEpisode(request) {
      runningEpisode = null;
      const episode = new LocalEpisode(pageData, policies, request);
      runningEpisode = episode;
      const { pilot, shield, pace } = request;
      sendMessage({ type: "begin", policy_label: pilot, shield, pace, scene: episode.scene });
      const intervalMs = (1000 * pageData.constants.STEP_SECONDS) / pace;
      let deadlineMs = performance.now();
      while (runningEpisode === episode) {
        const message = await episode.runStep();
        if (runningEpisode !== episode) return;
        sendMessage(message);
        if (message.outcome) runningEpisode = null;
        deadlineMs = Math.max(deadlineMs + intervalMs, performance.now());
        await new Promise((resolve) => setTimeout(resolve, deadlineMs - performance.now()));
      }
    }

    const handlers = {
      scene: ({ map }) => sendMessage({ type: "scene", scene: pageData.maps[map] }),
      launch: streamEpisode,
      keys({ action }) {
        if (runningEpisode) runningEpisode.keyboardAction = action;
      },
      cut({ strength }) {
        if (!runningEpisode) return;
        runningEpisode.injectFault(strength);
        sendMessage({ type: "fault", strength });
      },
      stop() {
        runningEpisode = null;
      },
    };

    return async (request) => {
      await undefined; // a reply never arrives before the caller has returned, as over a socket
      try {
        await handlers[request.type](request);
      } catch (error) {
        if (!(error instanceof RequestError)) throw error;
        sendMessage({ type: "error", message: error.message, is_running: runningEpisode !== null });
      }
    };
  };
}
