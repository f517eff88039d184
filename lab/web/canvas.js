// Drawing primitives in CSS pixels. A color is the name of a CSS variable in lab.css.

const colorCache = new Map();

function getColor(name) {
  if (!colorCache.has(name)) {
    colorCache.set(name, getComputedStyle(document.documentElement).getPropertyValue(`--${name}`));
  }
  return colorCache.get(name);
}

export class Painter {
  #context;

  /** Clear `canvas` and resize its bitmap to the screen's resolution. */
  constructor(canvas) {
    this.width = canvas.clientWidth;
    this.height = canvas.clientHeight;
    canvas.width = this.width * devicePixelRatio;
    canvas.height = this.height * devicePixelRatio;
    this.#context = canvas.getContext("2d");
    this.#context.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(this.#context, { lineJoin: "round", lineCap: "round", font: "12px system-ui, sans-serif" });
  }

  /** A point with a coordinate that is not finite leaves a gap. */
  #tracePath(points) {
    this.#context.beginPath();
    let isConnected = false;
    for (const [x, y] of points) {
      const isFinitePoint = Number.isFinite(x) && Number.isFinite(y);
      if (isFinitePoint && isConnected) this.#context.lineTo(x, y);
      else if (isFinitePoint) this.#context.moveTo(x, y);
      isConnected = isFinitePoint;
    }
  }

  drawLine(points, color, lineWidth = 1.5, dashes = []) {
    this.#tracePath(points);
    Object.assign(this.#context, { strokeStyle: getColor(color), lineWidth });
    this.#context.setLineDash(dashes);
    this.#context.stroke();
  }

  drawSegment(x0, y0, x1, y1, ...style) {
    this.drawLine(
      [
        [x0, y0],
        [x1, y1],
      ],
      ...style,
    );
  }

  fillPolygon(points, color) {
    this.#tracePath(points);
    this.#context.fillStyle = getColor(color);
    this.#context.fill();
  }

  fillRectangle(x, y, width, height, color) {
    this.#context.fillStyle = getColor(color);
    this.#context.fillRect(x, y, width, height);
  }

  drawFaultMarker(x, y, size) {
    this.fillPolygon(
      [
        [x - size, y - size],
        [x + size, y - size],
        [x, y + size],
      ],
      "gold",
    );
  }

  drawText(text, x, y, color = "soft", textAlign = "left") {
    Object.assign(this.#context, { fillStyle: getColor(color), textAlign });
    this.#context.fillText(text, x, y);
  }

  measureText(text) {
    return this.#context.measureText(text).width;
  }
}
