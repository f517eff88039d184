// Reads episodes that Python recorded, and prints what the JavaScript simulator and MPC do at each of their steps.
import { readFileSync } from "node:fs";
import { Simulator, Terrain } from "../../lab/web/arcade.js";
import { Mpc } from "../../lab/web/mpc.js";

const { constants, episodes } = JSON.parse(readFileSync(0));
const results = episodes.map(({ scene, start, executed, strengths }) => {
  const terrain = new Terrain(constants, scene);
  const simulator = new Simulator(terrain, start);
  const mpc = new Mpc(terrain);
  const actions = executed.map((executedAction, stepIndex) => {
    const state = { ...simulator.state };
    const { action } = mpc.searchPlans(state);
    simulator.step(executedAction, strengths[stepIndex]);
    mpc.observeTransition(state, executedAction, simulator.state);
    return action;
  });
  return { actions, outcome: simulator.outcome, state: Object.values(simulator.state) };
});
console.log(JSON.stringify(results));
