# Roll a release out in stages before a deadline. It may contain a bug, which shows only in the error rate.
name: rollout
horizon: 10  # days

actions:
  promote:  # To the next stage, but never while errors are high.
    requires: {prev.errors: [low, mid]}
    uses: {pipeline: 1}
    cost: 0.5
  rollback: {uses: {pipeline: 1}, cost: 2}
  patch:  # Find and fix the bug, while the release is out of service.
    requires: {prev.stage: none}
    duration: 2
    uses: {pipeline: 1}
    cost: 12

resources:
  pipeline: 1  # One action at a time.

events:
  rush: {once: 4..7, p: 0.7, seen: before}  # A day of heavy traffic may come.

effects:
  stage:
    states: [none, canary, half, all]
    rules:
      - {if: {rollback: true}, is: none}
      - {if: {promote: true, prev.stage: none}, is: canary}
      - {if: {promote: true, prev.stage: canary}, is: half}
      - {if: {promote: true}, is: all}
      - {keep: true}
  bug:
    seen: never
    initial: 0.35
    rules:
      - {if: {finished.patch: true, prev.bug: true}, p: 0.15}
      - {keep: true}
  errors:  # Report the day's error rate as a number, such as 0.023.
    states: [low, mid, high]
    cuts: [0.01, 0.05]
    rules:
      - {if: {stage: none}, is: low}
      - {if: {bug: true, stage: canary}, p: {low: 0.3, mid: 0.45, high: 0.25}}
      - {if: {bug: true}, p: {low: 0.1, mid: 0.3, high: 0.6}}
      - {if: {rush: true}, p: {low: 0.4, mid: 0.4, high: 0.2}}
      - {p: {low: 0.85, mid: 0.13, high: 0.02}}
  outage:
    rules:
      - {if: {bug: true, stage: all}, p: 0.5}
      - {if: {bug: true, stage: half, rush: true}, p: 0.5}
      - {if: {bug: true, stage: half}, p: 0.15}
      - {is: false}

objective: sum
cost_weight: 1
goals:
  - {node: stage, is: all, by: 8, weight: 30}  # The deadline.
  - {node: stage, is: all, weight: 30}  # Still fully released at the end.
  - {node: outage, is: false, during: all, weight: 60}
