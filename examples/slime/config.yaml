# The keys are those in docs/training.md, under "The shims' keys".
rolltap:
  # Without an agent, the built-in one sends each question and answers with the reply.
  # agent: arn:aws:bedrock-agentcore:us-west-2:123456789012:runtime/math-0123456789
  grader: math
  store: rolltap-store
  timeout: 900
