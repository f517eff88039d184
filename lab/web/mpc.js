// The policy `mpc`, as in teachers/arcade, for exact sensors, no delay and the rated turn rate.
import { clip, decodeAction, toRadians, wrapDegrees } from "./arcade.js";

const costBits = new DataView(new ArrayBuffer(8));

// As in teachers/beam.py, a cost is sorted without its lowest bits, so that rounding errors cannot break a tie.
function computeSortKey(cost, C) {
  costBits.setFloat64(0, cost);
  costBits.setUint32(4, costBits.getUint32(4) & ~C.NODE_INDEX_MASK);
  return costBits.getFloat64(0);
}

function computeRotationIntegrals(C) {
  const integrals = { finalCos: 0, finalSin: 0, velocityCos: 0, velocitySin: 0, positionCos: 0, positionSin: 0 };
  for (let substep = 1; substep <= C.SUBSTEP_COUNT; substep++) {
    const angle = toRadians(C.RATED_TURN_RATE * C.SUBSTEP_SECONDS * substep);
    integrals.finalCos = Math.cos(angle);
    integrals.finalSin = Math.sin(angle);
    integrals.velocityCos += C.SUBSTEP_SECONDS * integrals.finalCos;
    integrals.velocitySin += C.SUBSTEP_SECONDS * integrals.finalSin;
    integrals.positionCos += C.SUBSTEP_SECONDS * integrals.velocityCos;
    integrals.positionSin += C.SUBSTEP_SECONDS * integrals.velocitySin;
  }
  return integrals;
}

function makeKinematicState(state) {
  return { ...state, sin: Math.sin(toRadians(state.tilt)), cos: Math.cos(toRadians(state.tilt)) };
}

export class Mpc {
  constructor(terrain) {
    const { C } = terrain;
    this.C = C;
    this.terrain = terrain;
    this.thrust = C.RATED_THRUST;
    this.variance = C.INITIAL_VARIANCE;
    this.rotation = computeRotationIntegrals(C);
    this.noRotation = {
      finalCos: 1,
      finalSin: 0,
      velocityCos: C.STEP_SECONDS,
      velocitySin: 0,
      positionCos: C.DISPLACEMENT_FACTOR,
      positionSin: 0,
    };
  }

  // Update the thrust estimate by recursive least squares, from the executed `action`.
  observeTransition(state, action, nextState) {
    const { C } = this;
    const [turn, throttle] = decodeAction(action);
    if (!throttle || nextState.fuel <= 0) return;
    const restState = makeKinematicState({ x: 0, y: 0, vx: 0, vy: 0, tilt: state.tilt });
    const unitResponse = this.#predictStep(restState, turn, throttle);
    for (const [axis, gravity] of Object.entries({ vx: 0, vy: C.GRAVITY })) {
      const regressor = unitResponse[axis] / C.STEP_SECONDS + gravity;
      const measuredAcceleration = (nextState[axis] - state[axis]) / C.STEP_SECONDS + gravity;
      this.variance /= C.FAST_FORGETTING_FACTOR + this.variance * regressor ** 2;
      this.thrust += this.variance * regressor * (measuredAcceleration - regressor * this.thrust);
    }
    this.thrust = clip(this.thrust, ...C.THRUST_RANGE);
  }

  // Search one beam per first action. Returns their costs, the best action, and the states of its plan.
  searchPlans(state) {
    const { C } = this;
    const references = this.#computeReferences(state);
    const root = { state: makeKinematicState(state), totalCost: 0 };
    const actions = [...Array(C.ACTION_COUNT).keys()];
    const leaves = actions.map((firstAction) => {
      let beam = [this.#createChild(root, firstAction, references)];
      for (let depth = 1; depth < C.HORIZON; depth++) {
        const children = beam.flatMap((node) => actions.map((action) => this.#createChild(node, action, references)));
        const keepCount = depth < C.HORIZON - 1 ? C.BEAM : 1;
        const selected = new Set(children.toSorted((a, b) => a.sortKey - b.sortKey).slice(0, keepCount));
        beam = children.filter((node) => selected.has(node));
      }
      return beam[0];
    });
    const costs = leaves.map((node) => node.totalCost);
    const action = costs.indexOf(Math.min(...costs));
    const trajectory = [];
    for (let node = leaves[action]; node.parent; node = node.parent) trajectory.unshift(node.state);
    return { costs, action, trajectory };
  }

  #predictStep({ x, y, vx, vy, tilt, sin, cos }, turn, thrust) {
    const { C } = this;
    const rotation = turn ? this.rotation : this.noRotation;
    const turnCos = turn * cos;
    const turnSin = turn * sin;
    const thrustDx = sin * rotation.positionCos + turnCos * rotation.positionSin;
    const thrustDy = cos * rotation.positionCos - turnSin * rotation.positionSin;
    return {
      x: x + C.STEP_SECONDS * vx + thrust * thrustDx,
      y: y + C.STEP_SECONDS * vy + thrust * thrustDy - C.GRAVITY * C.DISPLACEMENT_FACTOR,
      vx: vx + thrust * (sin * rotation.velocityCos + turnCos * rotation.velocitySin),
      vy: vy + thrust * (cos * rotation.velocityCos - turnSin * rotation.velocitySin) - C.GRAVITY * C.STEP_SECONDS,
      tilt: wrapDegrees(tilt + turn * C.RATED_TURN_RATE * C.STEP_SECONDS),
      sin: sin * rotation.finalCos + turnCos * rotation.finalSin,
      cos: cos * rotation.finalCos - turnSin * rotation.finalSin,
    };
  }

  // The next three methods are as in teachers/arcade/cost.py.
  #computeApproachSpeed(x, bottom) {
    const { C, terrain } = this;
    const getMaxHeightTo = (endX) => terrain.getMaxHeight(Math.min(x, endX), Math.max(x, endX));
    const displacement = terrain.padCentre - x;
    let freeDistance = 0;
    while (freeDistance < Math.abs(displacement)) {
      const probeX = x + Math.sign(displacement) * (freeDistance + C.PROBE_SPACING);
      if (getMaxHeightTo(probeX) > bottom - C.OBSTACLE_CLEARANCE) break;
      freeDistance += C.PROBE_SPACING;
    }
    const speed = Math.sqrt(2 * C.APPROACH_DECELERATION * Math.max(0, freeDistance - C.OBSTACLE_DISTANCE));
    return getMaxHeightTo(terrain.padCentre) < bottom ? Math.max(speed, C.MIN_CRUISE_SPEED) : speed;
  }

  #computeClimbRate(remainingHeight, vy) {
    const { C } = this;
    const stoppableRate = Math.sqrt(2 * C.CLIMB_DECELERATION * Math.max(0, remainingHeight));
    return Math.max(C.CLIMB_RATE, Math.min(stoppableRate, vy + C.MAX_CLIMB_ERROR));
  }

  #computeReferences({ x, y, vx, vy }) {
    const { C, terrain } = this;
    const { padCentre, padTolerance, padHeight } = terrain;
    const [descentGain, minDescentRate, deceleration, cruiseSpeed, maxTilt, offsetGain] = C.OBJECTIVE_PARAMETERS[0];
    const bottom = y - C.RADIUS;
    const stopX = x + (vx * Math.abs(vx)) / (2 * C.LATERAL_DECELERATION);
    const maxOffset = Math.max(Math.abs(x - padCentre), Math.abs(stopX - padCentre));
    const offPadWeight = clip((2 * maxOffset) / padTolerance - 1, 0, 1);
    const routeHeight = terrain.getMaxHeight(Math.min(x, stopX, padCentre), Math.max(x, stopX, padCentre));
    const headroom = C.MAX_FLOOR_Y - C.RADIUS - routeHeight;
    const floorAltitude = offPadWeight * (routeHeight - padHeight + Math.min(C.ROUTE_CLEARANCE, headroom));
    const precision = clip(C.PRECISION_RANGE / Math.max(padTolerance, maxOffset), 1, C.MAX_PRECISION);
    const gainScale = Math.sqrt(precision);
    let offsetCost = C.OFFSET_COST * precision ** 2 * gainScale;

    let speedLimit = C.CRUISE_GAIN * (bottom - routeHeight);
    let climbRate = C.CLIMB_RATE;
    if (routeHeight > C.TALL_ROUTE_HEIGHT && speedLimit < cruiseSpeed) {
      speedLimit = Math.max(speedLimit, this.#computeApproachSpeed(x, bottom));
      climbRate = this.#computeClimbRate(padHeight + floorAltitude - bottom, vy);
      offsetCost *= C.OBSTACLE_DISTANCE / Math.max(C.OBSTACLE_DISTANCE, maxOffset);
    } else {
      speedLimit = Math.max(speedLimit, C.MIN_CRUISE_SPEED);
    }

    return {
      floorAltitude,
      descentGain,
      minDescentRate: minDescentRate - offPadWeight * (minDescentRate + climbRate),
      deceleration,
      cruiseSpeed: Math.min(speedLimit, cruiseSpeed),
      maxTilt,
      offsetGain: offsetGain * gainScale,
      tiltGain: C.TILT_GAIN * gainScale,
      proximityRange: Math.min(C.PROXIMITY_RANGE, headroom),
      offsetCost,
      vxCost: C.VX_COST * precision * gainScale,
    };
  }

  #computeCostRate({ x, y, vx, vy, tilt }, references) {
    const { C, terrain } = this;
    const offset = x - terrain.padCentre;
    const height = Math.max(0, y - C.RADIUS - terrain.padHeight) - references.floorAltitude;
    const referenceVx = clip(-references.offsetGain * offset, -references.cruiseSpeed, references.cruiseSpeed);
    const referenceTilt = clip(references.tiltGain * (referenceVx - vx), -references.maxTilt, references.maxTilt);
    const referenceVy = -Math.min(
      clip(references.descentGain * height, references.minDescentRate, C.MAX_DESCENT_RATE),
      Math.sqrt(2 * references.deceleration * Math.max(C.MIN_BRAKING_HEIGHT, height)),
    );
    return (
      references.offsetCost * offset ** 2 +
      references.vxCost * (vx - referenceVx) ** 2 +
      C.VY_COST * (vy - referenceVy) ** 2 +
      C.TILT_COST * (tilt - referenceTilt) ** 2
    );
  }

  #createChild(parent, action, references) {
    if (parent.isTerminal) return { ...parent, parent };
    const { C, terrain } = this;
    const [turn, throttle] = decodeAction(action);
    const state = this.#predictStep(parent.state, turn, throttle * this.thrust);
    const clearance = state.y - C.RADIUS - terrain.getMaxHeight(state.x);
    const isOffPad = Math.abs(state.x - terrain.padCentre) > terrain.padTolerance;
    const isOutOfBounds = terrain.isOutOfBounds(state);
    const isTerminal = isOutOfBounds || clearance <= 0;
    const proximityCost = isOffPad ? C.PROXIMITY_COST * Math.max(0, references.proximityRange - clearance) ** 2 : 0;
    const stepCost = isTerminal
      ? C.FAILURE_COST * (isOutOfBounds || isOffPad || !terrain.isSoftLanding(state))
      : (this.#computeCostRate(state, references) + proximityCost + C.THROTTLE_COST * throttle) * C.STEP_SECONDS;
    const totalCost = parent.totalCost + stepCost;
    return { state, parent, isTerminal, totalCost, sortKey: computeSortKey(totalCost, C) };
  }
}
