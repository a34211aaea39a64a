version: v2
lint:
  use: [STANDARD]
  # StreamAds carries the messages of AssignAds, by design.
  except: [RPC_REQUEST_RESPONSE_UNIQUE, RPC_REQUEST_STANDARD_NAME, RPC_RESPONSE_STANDARD_NAME]
