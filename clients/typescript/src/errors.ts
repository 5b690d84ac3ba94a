/** The one kind of error that this package throws, apart from the reason of an aborted signal. */

/** A refusal or failure. `message` is for people; `code` and `problem` are for programs. */
export class GradwireError extends Error {
  override readonly name = "GradwireError";
  /** One of the HTTP API's codes, such as "stale", or "timeout" for a wait that ran out. */
  readonly code: string;
  /** What the server sent, such as the `status` and a stale session's `version`. Empty if it sent nothing. */
  readonly problem: Readonly<Record<string, unknown>>;

  constructor(code: string, message: string, problem: Record<string, unknown> = {}) {
    super(message);
    this.code = code;
    this.problem = problem;
  }
}

export function invalid(message: string): GradwireError {
  return new GradwireError("invalid", message);
}

export function hasCode(error: unknown, ...codes: string[]): error is GradwireError {
  return error instanceof GradwireError && codes.includes(error.code);
}

/** A name as messages show it. */
export function quoted(name: string): string {
  return JSON.stringify(name.slice(0, 120));
}

/** A value's class, such as "Map" or "Float32Array". Unlike `instanceof`, it holds across frames and VMs. */
export function kindOf(value: unknown): string {
  return Object.prototype.toString.call(value).slice("[object ".length, -1);
}
