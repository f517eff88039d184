// The lander and the terrain. Every mark differs in shape as well as in color.
import { Painter } from "./canvas.js";

const STAR_POSITIONS = Array.from({ length: 70 }, (_, index) =>
  [(Math.sin(index * 12.99) * 437.5) % 1, (Math.sin(index * 78.2) * 912.3) % 1].map(Math.abs),
);
const MIN_LANDER_PIXELS = 10;
const CAMERA_ZOOM_OUT = 1.25;
const CAMERA_PADDING_SIZES = 16;
const PATH_UNITS_PER_SIZE = 10; // as in lab/frames.py
const EXPLOSION_POINT_COUNT = 18;

/** Return the world rectangle that holds the target pad and every pose in `poses`. */
function computeTrackingBounds(scene, poses, landerSize) {
  const [padLeft, padRight, padHeight] = scene.pads[scene.target];
  const xs = [(padLeft + padRight) / 2, ...poses.map(({ x }) => x)];
  const ys = [padHeight, ...poses.map(({ y }) => y)];
  const computeExtent = (values) =>
    CAMERA_ZOOM_OUT * (Math.max(...values) - Math.min(...values)) + CAMERA_PADDING_SIZES * landerSize;
  const computeCenter = (values) => (Math.max(...values) + Math.min(...values)) / 2;
  return {
    width: computeExtent(xs),
    height: computeExtent(ys),
    x: computeCenter(xs),
    y: computeCenter(ys) + 2 * landerSize,
  };
}

function computeMapBounds({ ground, ceiling }) {
  const left = ground[0][0];
  const right = ground.at(-1)[0];
  const bottom = Math.min(...ground.map(([, y]) => y)) - 0.06 * ceiling;
  return { width: right - left, height: ceiling - bottom, x: (left + right) / 2, y: (ceiling + bottom) / 2 };
}

function createCamera({ width, height }, bounds) {
  const scale = Math.min(width / bounds.width, height / bounds.height);
  return {
    scale,
    toScreen: ([x, y]) => [width / 2 + (x - bounds.x) * scale, height / 2 - (y - bounds.y) * scale],
    toWorld: ([x, y]) => [bounds.x + (x - width / 2) / scale, bounds.y - (y - height / 2) / scale],
  };
}

function drawTerrain(painter, camera, scene) {
  for (const [x, y] of STAR_POSITIONS) painter.fillRectangle(x * painter.width, y * painter.height, 1.2, 1.2, "star");
  const ground = scene.ground.map(camera.toScreen);
  const edges = [ground[0], ground.at(-1)];
  const left = Math.min(0, edges[0][0]);
  const right = Math.max(painter.width, edges[1][0]);
  painter.fillPolygon(
    [[left, painter.height], [left, edges[0][1]], ...ground, [right, edges[1][1]], [right, painter.height]],
    "rock",
  );
  painter.drawLine(ground, "rim");
  for (const [x, y] of edges) painter.drawSegment(x, 0, x, y, "line", 1, [2, 6]);
  scene.pads.forEach(([padLeft, padRight, padHeight], padIndex) => {
    const isTarget = padIndex === scene.target;
    const color = isTarget ? "green" : "soft";
    const [x0, y] = camera.toScreen([padLeft, padHeight]);
    const [x1] = camera.toScreen([padRight, padHeight]);
    painter.drawSegment(x0, y, x1, y, color, isTarget ? 4 : 2.5);
    painter.drawText(
      isTarget ? "target" : `pad ${padIndex}`,
      (x0 + x1) / 2,
      Math.min(y + 17, painter.height - 2),
      color,
      "center",
    );
  });
}

/** Return a function that maps points in lander sizes, with y upwards, to the screen. */
function createBodyTransform([centerX, centerY], tiltDegrees, sizePixels) {
  const cos = sizePixels * Math.cos((tiltDegrees * Math.PI) / 180);
  const sin = sizePixels * Math.sin((tiltDegrees * Math.PI) / 180);
  return (points) => points.map(([x, y]) => [centerX + x * cos + y * sin, centerY + x * sin - y * cos]);
}

function drawLander(painter, outline, transform, sizePixels, [turn, throttle]) {
  const drawPlume = (halfWidth, length, color) =>
    painter.fillPolygon(
      transform([
        [-halfWidth, -0.5],
        [halfWidth, -0.5],
        [0, -length],
      ]),
      color,
    );
  if (throttle) {
    drawPlume(0.32, 0.7 + 1.8 * throttle, "gold");
    drawPlume(0.15, 0.6 + 0.9 * throttle, "ink");
  }
  if (turn)
    painter.fillPolygon(
      transform([
        [-0.6 * turn, 0.68],
        [-0.75 * turn, 0.35],
        [-1.6 * turn, 0.6],
      ]),
      "gold",
    );
  for (const leg of outline.legs) painter.drawLine(transform(leg), "soft", Math.max(1.5, sizePixels / 10));
  painter.fillPolygon(transform(outline.hull), "ink");
  painter.fillPolygon(transform(outline.window), "blue");
}

function drawWreck(painter, outline, transform) {
  const drawBurst = (radius, color) => {
    const points = Array.from({ length: EXPLOSION_POINT_COUNT }, (_, index) => {
      const angle = (2 * Math.PI * index) / EXPLOSION_POINT_COUNT;
      const distance = index % 2 ? radius / 2 : radius;
      return [distance * Math.cos(angle), distance * Math.sin(angle)];
    });
    painter.fillPolygon(transform(points), color);
  };
  drawBurst(2.4, "red");
  drawBurst(1.5, "gold");
  const halfCount = outline.hull.length / 2;
  painter.fillPolygon(transform(outline.hull.slice(0, halfCount).map(([x, y]) => [x - 0.4, y])), "ink");
  painter.fillPolygon(transform(outline.hull.slice(halfCount).map(([x, y]) => [x + 0.4, y - 0.3])), "ink");
}

function drawTrail(painter, episode, time, toCenter) {
  const stepIndex = episode.getStepIndex(time);
  const trail = episode.steps.slice(0, stepIndex + 1).map(toCenter);
  painter.drawLine([...trail, toCenter(episode.getPose(time))], "blue");
  for (const [x, y] of episode.vetoSteps.filter((index) => index <= stepIndex).map((index) => trail[index])) {
    for (const slope of [-1, 1]) painter.drawSegment(x - 3, y - 3 * slope, x + 3, y + 3 * slope, "red", 1.2);
  }
  if (episode.faultStep !== null && episode.faultStep <= stepIndex) {
    const [x, y] = trail[episode.faultStep];
    painter.drawFaultMarker(x, y, 7);
    painter.drawText("fault", x + 14, y + 3, "gold");
  }
}

function drawForecast(painter, episode, time, toCenter, landerSize) {
  const step = time < episode.steps.length && episode.steps.findLast(({ path }, index) => index <= time && path);
  if (!step) return;
  const unit = landerSize / PATH_UNITS_PER_SIZE;
  const points = [toCenter(episode.getPose(time))];
  for (let index = 0; index < step.path.length; index += 2) {
    points.push(toCenter({ x: step.x + unit * step.path[index], y: step.y + unit * step.path[index + 1] }));
  }
  painter.drawLine(points, "green", 3, [0.1, 6]);
}

/** Draw `episode` at `time`, in steps, and return the function from canvas pixels to world coordinates. */
export function drawScene(canvas, outline, lander, episode, time, showsWholeMap) {
  const painter = new Painter(canvas);
  const { scene, steps } = episode;
  const pose = episode.getPose(time);
  // Episodes that are shown side by side share one camera.
  const poses = episode.peers.map((peer) => peer.getPose(time));
  const camera = createCamera(
    painter,
    showsWholeMap ? computeMapBounds(scene) : computeTrackingBounds(scene, poses, lander.size),
  );
  const sizePixels = Math.max(MIN_LANDER_PIXELS, lander.size * camera.scale);
  const toCenter = ({ x, y }) => camera.toScreen([x, y + sizePixels / camera.scale]);

  drawTerrain(painter, camera, scene);
  if (steps.length) {
    drawTrail(painter, episode, time, toCenter);
  } else {
    const arrowSeconds = 2 * Math.sqrt(lander.size);
    const { vx, vy } = episode.final_state;
    const arrowTip = { x: pose.x + arrowSeconds * vx, y: pose.y + arrowSeconds * vy };
    painter.drawLine([pose, arrowTip].map(toCenter), "blue", 2, [4, 4]);
  }
  const transform = createBodyTransform(toCenter(pose), pose.tilt, sizePixels);
  const flames = time < steps.length ? lander.flames[steps[episode.getStepIndex(time)].executed] : [0, 0];
  if (episode.hasEnded(time) && episode.outcome === "crashed") drawWreck(painter, outline, transform);
  else drawLander(painter, outline, transform, sizePixels, flames);
  drawForecast(painter, episode, time, toCenter, lander.size);
  return camera.toWorld;
}
