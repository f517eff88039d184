// The arcade simulator, as in worlds/arcade/physics.py. `C` holds that module's constants, and a test checks parity.

export const clip = (value, low, high) => Math.min(Math.max(value, low), high);
export const toRadians = (degrees) => degrees * (Math.PI / 180);
export const wrapDegrees = (angle) => angle - 360 * (angle >= 180) + 360 * (angle < -180);
// Returns [turn, throttle].
export const decodeAction = (action) => [Math.floor(action / 3) - 1, (action % 3) / 2];

export class Terrain {
  constructor(C, { ground, pads, target }) {
    const [left, right, height] = pads[target];
    this.C = C;
    this.pads = pads;
    this.targetIndex = target;
    this.padHeight = height;
    this.padCentre = (left + right) / 2;
    this.padTolerance = (right - left) / 2 - C.RADIUS;
    this.segments = ground.slice(1).map(([x1, y1], index) => {
      const [x0, y0] = ground[index];
      return [x0, x1, y0, (y1 - y0) / (x1 - x0)];
    });
  }

  // The maximum terrain height under the hull while its centre moves from `minX` to `maxX`.
  getMaxHeight(minX, maxX = minX) {
    const left = minX - this.C.RADIUS;
    const right = maxX + this.C.RADIUS;
    let maxHeight = 0;
    for (const [x0, x1, y0, slope] of this.segments) {
      if (right < x0 || left > x1) continue;
      maxHeight = Math.max(maxHeight, y0 + slope * (clip(slope > 0 ? right : left, x0, x1) - x0));
    }
    return maxHeight;
  }

  // Returns where the lander can stop, and the maximum terrain height between it, that point and the pad.
  computeRoute({ x, vx }) {
    const stopX = x + (vx * Math.abs(vx)) / (2 * this.C.LATERAL_DECELERATION);
    const waypoints = [x, stopX, this.padCentre];
    return { stopX, routeHeight: this.getMaxHeight(Math.min(...waypoints), Math.max(...waypoints)) };
  }

  isOutOfBounds({ x, y }) {
    return x < this.C.RADIUS || x > this.C.WIDTH - this.C.RADIUS || y > this.C.CEILING;
  }

  isSoftLanding({ vx, vy, tilt }) {
    const { MAX_LANDING_VX, MAX_LANDING_DESCENT_RATE, MAX_LANDING_TILT } = this.C;
    const isSlow = Math.abs(vx) <= MAX_LANDING_VX && vy >= -MAX_LANDING_DESCENT_RATE && vy <= 0;
    return isSlow && Math.abs(tilt) <= MAX_LANDING_TILT;
  }
}

export class Simulator {
  constructor(terrain, start) {
    this.terrain = terrain;
    this.state = { ...start, fuel: terrain.C.FUEL_CAPACITY };
    this.substepCount = 0;
    this.outcome = null;
  }

  // Apply `action` for one step, with the engine at the fraction `engineStrength` of its rated thrust.
  step(action, engineStrength) {
    for (let substep = 0; substep < this.terrain.C.SUBSTEP_COUNT && !this.outcome; substep++) {
      this.#integrateSubstep(action, engineStrength);
      this.substepCount++;
      this.outcome = this.#classifyState();
    }
  }

  #integrateSubstep(action, engineStrength) {
    const { state } = this;
    const { C } = this.terrain;
    const [turn, throttle] = decodeAction(action);
    const requestedFuel = (C.ENGINE_BURN_RATE * throttle + C.TURN_BURN_RATE * Math.abs(turn)) * C.SUBSTEP_SECONDS;
    const burnedFuel = Math.min(requestedFuel, state.fuel);
    const fuelFraction = requestedFuel ? burnedFuel / requestedFuel : 1;
    state.fuel -= burnedFuel;
    state.tilt = wrapDegrees(state.tilt + fuelFraction * turn * C.RATED_TURN_RATE * C.SUBSTEP_SECONDS);
    const acceleration = fuelFraction * throttle * engineStrength * C.RATED_THRUST;
    state.vx += C.SUBSTEP_SECONDS * acceleration * Math.sin(toRadians(state.tilt));
    state.vy += C.SUBSTEP_SECONDS * (acceleration * Math.cos(toRadians(state.tilt)) - C.GRAVITY);
    state.x += C.SUBSTEP_SECONDS * state.vx;
    state.y += C.SUBSTEP_SECONDS * state.vy;
  }

  #classifyState() {
    const { state, terrain } = this;
    const { RADIUS, MAX_SUBSTEPS } = terrain.C;
    if (terrain.isOutOfBounds(state)) return "out_of_bounds";
    if (state.y - RADIUS > terrain.getMaxHeight(state.x)) return this.substepCount >= MAX_SUBSTEPS ? "timeout" : null;
    if (!terrain.isSoftLanding(state)) return "crashed";
    const isOverPad = ([left, right]) => left + RADIUS <= state.x && state.x <= right - RADIUS;
    if (isOverPad(terrain.pads[terrain.targetIndex])) return "landed";
    return terrain.pads.some(isOverPad) ? "off_pad" : "crashed";
  }
}
