def reason_for(function, error):
    return ""
